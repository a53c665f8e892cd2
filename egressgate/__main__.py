from egressgate.cli import main

main()
