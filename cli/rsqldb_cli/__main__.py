from rsqldb_cli.main import main

main()
