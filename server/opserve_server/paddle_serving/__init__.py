"""Paddle Serving's interface for Python services. A script that imports these names runs on opserve."""

from opserve_protos.paddle import pipeline_pb2 as pipeline_service_pb2
from opserve_server.paddle_serving.channel import (
    ChannelData,
    ChannelDataErrcode,
    ChannelDataType,
    CustomException,
    CustomExceptionCode,
    ProductErrCode,
)
from opserve_server.paddle_serving.local_predict import LocalPredictor
from opserve_server.paddle_serving.pipeline import LocalServiceHandler, Op, PipelineServer, RequestOp, ResponseOp
from opserve_server.paddle_serving.web_service import WebService

__all__ = [
    "ChannelData",
    "ChannelDataErrcode",
    "ChannelDataType",
    "CustomException",
    "CustomExceptionCode",
    "LocalPredictor",
    "LocalServiceHandler",
    "Op",
    "PipelineServer",
    "ProductErrCode",
    "RequestOp",
    "ResponseOp",
    "WebService",
    "pipeline_service_pb2",
]
