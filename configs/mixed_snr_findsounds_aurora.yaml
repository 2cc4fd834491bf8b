# The paper's own sounds: FindSounds clips in class folders, and Aurora 2's headerless noises.
# Give your folders with --events and --noise. A wrong byte order is noticed and reported.
events: data/findsounds
noise: data/aurora2/noises
raw: {sample_rate: 8000, byte_order: big}
sample_rate: 8000
