"""Registers the benchmark's rewards with swift_rl."""

from scores import checksum, last_number

from swift_rl.rewards import orms

orms["checksum"], orms["last_number"] = checksum, last_number
