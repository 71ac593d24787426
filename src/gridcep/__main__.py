from gridcep.cli.main import main

main()
