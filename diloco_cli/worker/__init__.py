"""What runs inside a syncer or island process around its loop, and how such a process is started."""
