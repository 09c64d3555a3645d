"""Which sample comes when. Arrays in, arrays out, no I/O."""
