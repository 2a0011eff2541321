from rocflow.cli.main import main

main()
