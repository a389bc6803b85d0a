# The scripts that write the reference values import packages that the tests do not need.
collect_ignore_glob = ["*.py"]
