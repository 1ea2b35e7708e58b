/* compare yolo|train CFG: runs a network of Darknet's on made-up data.
 *
 * Built with Darknet's CPU code, it saves random weights and its results. Built with the GPU code, it loads those
 * weights, and must get the same results. */
#include <math.h>

#include "darknet.h"
#include "network.h"
#include "parser.h"

static unsigned state = 1;
static float uniform(void) { return ((state = state * 1664525 + 1013904223) >> 8) / 16777216.0f; }

static FILE *results;

static void settle(const char *what, const float *values, int count, double tolerance) {
#ifdef GPU
    double worst = 0, largest = 0;
    for (int i = 0; i < count; i++) {
        float wanted;
        if (fread(&wanted, sizeof wanted, 1, results) != 1 || isnan(values[i] - wanted)) exit(1);
        worst = fmax(worst, fabs(values[i] - wanted)), largest = fmax(largest, fabs(wanted));
    }
    printf("%s: %d values of up to %g differ by up to %g\n", what, count, largest, worst);
    if (largest == 0 || worst > tolerance * largest) exit(1);
#else
    fwrite(values, sizeof *values, count, results);
#endif
}

static void detect(network net) {
    float *image = malloc(net.inputs * sizeof *image);
    for (int i = 0; i < net.inputs; i++) image[i] = uniform();
    network_predict(net, image);
    for (int i = 0; i < net.n; i++)
        if (net.layers[i].type == YOLO) settle("detections", net.layers[i].output, net.layers[i].outputs, 1e-4);
}

/* The class of an image is its brightest channel. */
static void train(network net) {
    enum { STEPS = 20 };
    float *x = malloc(net.batch * net.inputs * sizeof *x), *y = malloc(net.batch * net.c * sizeof *y), losses[STEPS];
    /* Darknet sets this only for some kinds of layer, and its CPU code never clears the gradients of the others. */
    for (int i = 0; i < net.n; i++) net.layers[i].train = 1;
    for (int step = 0; step < STEPS; step++) {
        for (int i = 0; i < net.batch; i++) {
            int class = uniform() * net.c;
            for (int j = 0; j < net.c; j++) y[i * net.c + j] = j == class;
            for (int j = 0; j < net.inputs; j++) x[i * net.inputs + j] = uniform() - 0.5 + (j / (net.w * net.h) == class);
        }
        losses[step] = train_network_datum(net, x, y) / net.batch;
        ++*net.cur_iteration;
#ifdef GPU
        update_network_gpu(net);
#else
        update_network(net);
#endif
    }
    printf("the loss falls from %g to %g\n", losses[0], losses[STEPS - 1]);
    if (!(losses[STEPS - 1] < losses[0] / 4)) exit(1);
    settle("losses", losses, STEPS, 1e-4);
}

int main(int count, char **arguments) {
    if (count != 3) return 2;
    int is_training = !strcmp(arguments[1], "train");
    network net = is_training ? parse_network_cfg(arguments[2]) : parse_network_cfg_custom(arguments[2], 1, 1);
#ifdef GPU
    load_weights(&net, "weights");
    results = fopen("results", "rb");
#else
    for (int i = 0; i < net.n; i++) {
        layer one = net.layers[i];
        for (int j = 0; one.batch_normalize && j < one.n; j++) one.rolling_variance[j] = 0.2 + uniform() / 4;
    }
    save_weights(net, "weights");
    results = fopen("results", "wb");
#endif
    state = 2;
    is_training ? train(net) : detect(net);
    return fclose(results);
}
