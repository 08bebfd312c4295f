"""The protocol's names for element types."""

from opserve_protos import dtypes

_RENAMED = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16", "string": "BYTES"}

# The protocol has no float8 or complex types. They go by our names for them.
TO_DATATYPE = {dtype: _RENAMED.get(dtype, dtype.upper()) for dtype in dtypes.TO_WIRE}
FROM_DATATYPE = {datatype: dtype for dtype, datatype in TO_DATATYPE.items()}
NUMPY_TO_DATATYPE = {dtypes.TO_NUMPY[dtype]: datatype for dtype, datatype in TO_DATATYPE.items()}

# As a model's configuration spells them.
TO_CONFIG_TYPE = {
    dtype: "TYPE_STRING" if dtype == "string" else f"TYPE_{datatype}"
    for dtype, datatype in TO_DATATYPE.items()
    if not dtype.startswith(("float8", "complex"))
}
FROM_CONFIG_TYPE = {config_type: dtype for dtype, config_type in TO_CONFIG_TYPE.items()}
