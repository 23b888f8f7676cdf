"""The parts that model families and drafters are built from."""
