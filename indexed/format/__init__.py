"""The .bin/.idx format: layouts, reader, builder, merge and manifest."""
