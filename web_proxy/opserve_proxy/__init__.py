"""The HTTP half of opserve. It has no public Python interface; `opserve proxy` runs it."""
