# Seeded word problems that need no download: 56 to train on and 40 to test on, unless told otherwise.
path: null
