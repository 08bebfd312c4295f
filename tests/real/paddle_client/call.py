"""Runs in Paddle Serving's own environment: makes the calls on stdin with its clients, and saves the results."""

import json
import sys
from pathlib import Path

import numpy as np
from google.protobuf.json_format import MessageToDict
from paddle_serving_client import Client, HttpClient
from paddle_serving_server.pipeline import PipelineClient


def default_client(call):
    client = Client()
    client.load_client_config(call["config"])
    client.add_variant("only", [call["endpoint"]], 100)
    client.connect()
    return client


def http_client(call):
    client = HttpClient(*call["endpoint"].split(":"))
    client.load_client_config(call["config"])
    client.set_use_grpc_client(call["client"] == "grpc")
    client.set_http_proto(call["client"] != "json")
    client.set_request_compress(True)
    client.set_response_compress(True)
    client.connect([call["endpoint"]])
    return client


def pipeline_client(call):
    client = PipelineClient()
    client.connect([call["endpoint"]])
    # Otherwise it looks up this machine's name.
    call["feed"]["clientip"] = "127.0.0.1"
    return client


def make(call):
    for name, dtype in call["dtypes"].items():
        call["feed"][name] = np.array(call["feed"][name], dtype)
    client = {"baidu_std": default_client, "pipeline": pipeline_client}.get(call["client"], http_client)(call)
    return client.predict(call["feed"], **call["options"])


def plain(value):
    return value.tolist() if hasattr(value, "tolist") else MessageToDict(value, preserving_proto_field_name=True)


Path("results.json").write_text(json.dumps([make(call) for call in json.load(sys.stdin)], default=plain))
