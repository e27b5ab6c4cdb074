from ntx_gds.cli.app import main

main()
