# Needs Debian's g++, pkg-config, libgrpc++-dev, libprotobuf-dev and protobuf-compiler-grpc.
PROTOS := ../../protos/opserve_protos/v1
BUILD := build
LIBRARIES := grpc++ protobuf
OBJECTS := $(addprefix $(BUILD)/,call_with_ids.o inference.pb.o inference.grpc.pb.o)
COMPILE = $(CXX) -std=c++17 -I$(BUILD) $(shell pkg-config --cflags $(LIBRARIES)) $(CXXFLAGS) -c -o $@

$(BUILD)/call_with_ids: $(OBJECTS)
	$(CXX) -o $@ $^ $(shell pkg-config --libs $(LIBRARIES))

$(BUILD)/call_with_ids.o: call_with_ids.cc $(BUILD)/inference.pb.h
	$(COMPILE) -Wall -Wextra $<

$(BUILD)/%.pb.o: $(BUILD)/inference.pb.h
	$(COMPILE) $(BUILD)/$*.pb.cc

$(BUILD)/inference.pb.h: $(PROTOS)/inference.proto
	mkdir -p $(BUILD)
	protoc -I $(PROTOS) --cpp_out=$(BUILD) --grpc_out=$(BUILD) --plugin=protoc-gen-grpc=$$(command -v grpc_cpp_plugin) $<
