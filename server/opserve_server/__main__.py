from opserve_server.cli.main import main

main(prog_name="opserve")
