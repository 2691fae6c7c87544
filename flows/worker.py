"""The module that starts a worker. Running gateways hold this name."""

from branchwise.flows.resources.worker_main import main

if __name__ == "__main__":
    main()
