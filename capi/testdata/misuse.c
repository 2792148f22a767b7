// Makes wrong calls. Each must return an error that names the cause, and leave the library usable.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "moe.h"

static void expect(int line, moe_error *error, const char *words) {
  if (words ? !error || !strstr(error->message, words) : error != NULL) {
    fprintf(stderr, "line %d: got \"%s\", want \"%s\"\n", line, error ? error->message : "", words ? words : "");
    exit(1);
  }
  moe_free(error);
}

#define SUCCEEDS(call) expect(__LINE__, call, NULL)
#define FAILS(call, words) expect(__LINE__, call, words)

int main(int argc, char **argv) {
  if (argc != 2 || moe_abi() != MOE_ABI) return 1;
  moe_device device;
  moe_stream stream;
  moe_model model;
  moe_layer layer;
  FAILS(moe_device_open("tpu", 0, 0, &device), "tpu");
  FAILS(moe_device_open("cpu", 0, 0, NULL), "NULL");
  SUCCEEDS(moe_device_open("cpu", 0, 0, &device));
  SUCCEEDS(moe_stream_open(device, NULL, &stream));
  FAILS(moe_model_open("absent", &model), "absent");
  FAILS(moe_model_borrow(device, "{}", &(moe_tensor){.name = "w", .dtype = "F64", .data = argv}, 1, &model), "F64");
  SUCCEEDS(moe_model_open(argv[1], &model));
  FAILS(moe_layer_load(model, device, &(moe_choice){.layer = 2}, &layer), "not an open device");
  FAILS(moe_layer_load(device, model, &(moe_choice){.layer = 99}, &layer), "layer 99");
  FAILS(moe_layer_load(device, model, &(moe_choice){.layer = 2, .bank = 2}, &layer), "no bank 2");
  FAILS(moe_layer_load(device, model, &(moe_choice){.layer = 2, .banned_count = 1}, &layer), "NULL");
  int32_t offloaded = 1;
  SUCCEEDS(moe_layers_load(device, model, &(moe_choice){.layer = 2, .bank = 1}, 1, 0, 0, &layer, &offloaded));
  SUCCEEDS(moe_close(model));
  SUCCEEDS(moe_close(layer));
  FAILS(moe_close(layer), "not open");

  // One ungated expert that gives 3 * relu(2 * x).
  float up = 2, down = 3, x = 5, y = 0, weight = 1;
  int32_t id = 1;
  moe_experts experts = {.count = 1, .hidden = 1, .layout = MOE_UNGATED, .activation.function = MOE_RELU, .up = &up, .down = &down};
  FAILS(moe_layer_of_experts(device, &experts, &layer), "width 0");
  experts.width = 1;
  SUCCEEDS(moe_layer_of_experts(device, &experts, &layer));
  SUCCEEDS(moe_close(device)); // the layer and the stream keep it
  moe_batch batch = {.tokens = -1, .slots = 1, .input = &x, .output = &y, .replay_ids = &id, .replay_weights = &weight};
  FAILS(moe_forward(layer, stream, &batch), "negative");
  batch.tokens = 1;
  FAILS(moe_forward(layer, stream, &batch), "id 1");
  id = 0;

  pid_t child = fork();
  if (child == 0) {
    alarm(60);
    FAILS(moe_forward(layer, stream, &batch), "forked");
    _exit(0);
  }
  int status;
  waitpid(child, &status, 0);
  SUCCEEDS(moe_forward(layer, stream, &batch));
  return status != 0 || offloaded || y != 30;
}
