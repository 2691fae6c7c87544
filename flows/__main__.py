from branchwise.flows.cli.app import main

main()
