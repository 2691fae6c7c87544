# With TARGET=cuda: GPU 0 for the generator and the scheduled jobs, and GPU 1 for the reward model.
services:
  gateway: &first
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }] } } }
  schedule: *first
  prm-workers:
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }] } } }
