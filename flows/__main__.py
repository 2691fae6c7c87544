from branchwise.flows.cli import main

main()
