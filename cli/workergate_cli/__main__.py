from workergate_cli.main import main

main(prog_name="workergate")
