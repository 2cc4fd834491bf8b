"""A user's audio, tables and annotations, as clips and scenes."""
