// Sends sequences of ids to a model, and prints its float32 and int64 outputs, one on each line.
//
//   make && build/call_with_ids 127.0.0.1:9293 MODEL INPUT "8 233 52" "601 7"
//
// As in Paddle's C API, the sequences travel end to end, with the position at which each one starts.

#include <grpcpp/grpcpp.h>

#include <chrono>
#include <cstdint>
#include <cstring>
#include <iostream>
#include <limits>
#include <sstream>
#include <string>
#include <vector>

#include "inference.grpc.pb.h"

namespace api = opserve::v1;

// Tensors are little-endian on the wire, and these functions copy memory as it is.
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

void AddInput(api::PredictRequest& request, const std::string& name, const std::vector<int64_t>& values) {
  api::Tensor& tensor = *request.add_inputs();
  tensor.set_name(name);
  tensor.set_dtype(api::INT64);
  tensor.add_shape(values.size());
  tensor.set_data(values.data(), values.size() * sizeof(int64_t));
}

template <typename Value>
void Print(const api::Tensor& tensor) {
  std::cout << tensor.name() << ":";
  for (size_t at = 0; at + sizeof(Value) <= tensor.data().size(); at += sizeof(Value)) {
    Value value;
    std::memcpy(&value, tensor.data().data() + at, sizeof(Value));
    std::cout << " " << value;
  }
  std::cout << "\n";
}

int main(int argc, char** argv) {
  if (argc < 5) {
    std::cerr << "usage: " << argv[0] << " HOST:PORT MODEL INPUT \"ID ID ...\"...\n";
    return 2;
  }
  const std::string endpoint = argv[1], model = argv[2], input = argv[3];

  // The last of the starts is where the last sequence ends.
  std::vector<int64_t> ids, starts = {0};
  for (int index = 4; index < argc; ++index) {
    std::istringstream sequence(argv[index]);
    for (int64_t id; !(sequence >> std::ws).eof(); ids.push_back(id)) {
      if (!(sequence >> id)) {
        std::cerr << "\"" << argv[index] << "\" is not a list of ids with spaces between them\n";
        return 2;
      }
    }
    starts.push_back(ids.size());
  }

  api::PredictRequest request;
  request.set_model(model);
  AddInput(request, input, ids);
  AddInput(request, input + ".lod", starts);

  grpc::ChannelArguments options;
  options.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  options.SetMaxReceiveMessageSize(-1);
  auto server = api::Inference::NewStub(grpc::CreateCustomChannel(endpoint, grpc::InsecureChannelCredentials(), options));

  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(30));
  api::PredictResponse response;
  if (grpc::Status status = server->Predict(&context, request, &response); !status.ok()) {
    std::cerr << "error " << status.error_code() << ": " << status.error_message() << "\n";
    return 1;
  }

  std::cout.precision(std::numeric_limits<float>::max_digits10);
  for (const api::Tensor& output : response.outputs()) {
    if (output.dtype() == api::FLOAT32) Print<float>(output);
    if (output.dtype() == api::INT64) Print<int64_t>(output);
  }
}
