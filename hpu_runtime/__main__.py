from hpu_runtime.cli import main

main()
