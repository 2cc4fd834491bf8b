# A harder simulation for recipes/med_videos.py: an event's videos share only their sounds.
simulation: {setting_db: null}
