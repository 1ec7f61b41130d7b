"""The watchdog as a program. Stored Kubernetes manifests name this module, so it cannot move."""

from diloco_cli.worker.watchdog import main

if __name__ == "__main__":
    main()
