/* Run a net's object: `run_object THREADS RUNS` reads x.bin and writes its outputs to y.bin.
 * It prints the best run's seconds, and its peak memory in MB. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "net.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static double peak_megabytes(void) {
    char line[256];
    long kilobytes = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) sscanf(line, "VmHWM: %ld", &kilobytes);
    return kilobytes / 1024.;
}

int main(int count, char **arguments) {
    static const int input_sizes[] = NET_INPUT_SIZES, output_sizes[] = NET_OUTPUT_SIZES;
    float *input = malloc(input_sizes[0] * sizeof(float)), *outputs[NET_OUTPUTS];
    if (count != 3 || !fread(input, input_sizes[0] * sizeof(float), 1, fopen("x.bin", "rb"))) return 2;
    for (int i = 0; i < NET_OUTPUTS; i++) outputs[i] = malloc(output_sizes[i] * sizeof(float));
    void *net = net_create(atoi(arguments[1]));
    if (!net) return 2;
    double best = 1e9;
    for (int run = atoi(arguments[2]); run > 0; run--) {
        double start = now();
        net_run(net, (const float *[]){input}, outputs);
        if (now() - start < best) best = now() - start;
    }
    FILE *results = fopen("y.bin", "wb");
    for (int i = 0; i < NET_OUTPUTS; i++) fwrite(outputs[i], sizeof(float), output_sizes[i], results);
    printf("%g %g\n", best, peak_megabytes());
    net_free(net);
}
