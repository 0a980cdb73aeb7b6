import importlib.util

# These need an environment of their own, from `make test-deploy`.
collect_ignore_glob = [] if importlib.util.find_spec("kubernetes_validate") else ["test_*.py"]
