"""What every layer uses: checks on arguments, keys, pytrees, sharding and stopping."""
