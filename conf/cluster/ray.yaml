kind: ray
threads: 1
