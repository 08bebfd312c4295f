"""What passes between a pipeline's ops, and the numbers of its errors."""

import enum
from dataclasses import dataclass
from typing import Any


class ChannelDataErrcode(enum.Enum):
    OK = 0
    PRODUCT_ERROR = 50
    NOT_IMPLEMENTED = 3000
    CLOSED_ERROR = 3001
    NO_SERVICE = 3002
    INIT_ERROR = 3003
    CONF_ERROR = 4000
    INPUT_PARAMS_ERROR = 5000
    TIMEOUT = 6000
    TYPE_ERROR = 7000
    RPC_PACKAGE_ERROR = 8000
    CLIENT_ERROR = 9000
    UNKNOW = 10000


CustomExceptionCode = ChannelDataErrcode


class CustomException(Exception):
    """An op raises it to answer with an error's number and text."""

    def __init__(self, exceptionCode: ChannelDataErrcode, errorMsg: str, isSendToUser: bool = False) -> None:
        """Without `isSendToUser`, Paddle Serving stops the whole service. Here it is an exception like any other."""
        super().__init__(errorMsg)
        self.code, self.is_for_caller = exceptionCode, isSendToUser


class ProductErrCode(enum.Enum):
    """The base for a service's own error numbers."""


class ChannelDataType(enum.Enum):
    DICT = 0
    CHANNEL_NPDATA = 1
    ERROR = 2


@dataclass
class ChannelData:
    """What a ResponseOp packs: the last op's result, or the error that an op returned."""

    datatype: int
    dictdata: dict[str, Any] | None = None
    id: int = 0
    log_id: int | None = None
    error_code: int = 0
    error_info: str = ""
    prod_error_code: int | None = None
    prod_error_info: str = ""

    def parse(self) -> dict[str, Any] | None:
        return self.dictdata
