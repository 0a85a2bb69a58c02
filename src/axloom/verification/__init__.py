"""The `verify` option: each loop nest is compared with the reference interpreter."""
