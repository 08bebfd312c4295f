"""Writes the graphs of decoders that no exporter covers. These run in the exporters' environment, without opserve."""
