// From pixels to the network's input, and from its output to candidate boxes.
#include "common.cuh"

// One axis of a resize: output i is the sum over `count` taps of weights[i][tap] * source[starts[i] + tap].
struct Taps { const int* starts; const float* weights; int count, outputs; };

enum Rounding { NONE, PILLOW, OPENCV };
__device__ inline float whole_level(float level) { return fminf(fmaxf(floorf(level + 0.5f), 0), 255); }

// picture (y.height, width, y.channels) to y.
KERNEL resize_across(View y, int images, const unsigned char* picture, int width, Taps taps, int rounding) {
    Place at(y);
    if (at.image >= images) return;
    const unsigned char* source = picture + ((Index)at.row * width + taps.starts[at.column]) * y.channels + at.channel;
    const float* weights = taps.weights + at.column * taps.count;
    float level = 0;
    for (int tap = 0; tap < taps.count; tap++) level += source[tap * y.channels] * weights[tap];
    at.of(y) = rounding == PILLOW ? whole_level(level) : rounding == OPENCV ? floorf(level * 128) / 128 : level;
}

// Also pads and normalises. numbers holds the three gains, then the three offsets.
KERNEL resize_down(
    View y, int images, View x, Taps taps, int top, int left, float pad, int rounding, int rgb, const float* numbers
) {
    Place at(y);
    if (at.image >= images) return;
    int row = at.row - top, column = at.column - left, channel = x.channels == 1 ? 0 : rgb ? 2 - at.channel : at.channel;
    float level = pad;
    if (row >= 0 && row < taps.outputs && column >= 0 && column < x.width) {
        level = 0;
        for (int tap = 0; tap < taps.count; tap++) {
            float term = x.at(0, taps.starts[row] + tap, column, channel) * taps.weights[row * taps.count + tap];
            level += rounding == OPENCV ? floorf(term * 4) / 4 : term;
        }
        if (rounding) level = whole_level(level);
    }
    at.of(y) = level * numbers[at.channel] + numbers[3 + at.channel];
}

enum Decode { V3, V5, NEW_COORDS, YOLOX, YOLOX_ACTIVATED };
struct Head { const float* anchors; int count, decode; float stride_x, stride_y, scale_xy, largest_logit; };

__device__ inline float probability(float value, Head head) {
    return head.decode == NEW_COORDS || head.decode == YOLOX_ACTIVATED ? value : sigmoid(value);
}

__device__ inline float centre(float value, Head head) {
    return head.decode >= YOLOX ? value : head.scale_xy * (probability(value, head) - 0.5f) + 0.5f;
}

__device__ inline float growth(float value, Head head) {
    if (head.decode == V3 || head.decode >= YOLOX) return expf(value > head.largest_logit ? head.largest_logit : value);
    return 4 * probability(value, head) * probability(value, head);
}

// A thread per cell and anchor. Rows arrive in any order, so each gets an ordinal: its place in the CPU's list.
// `found` counts them all, even past `capacity`.
KERNEL decode(
    View x, Head head, float conf, int multi_label, Index first_ordinal,
    float* rows, Index* ordinals, int* found, int capacity
) {
    int number = thread_number(), pixel = number / head.count, anchor = number % head.count;
    if (pixel >= x.height * x.width) return;
    int fields = x.channels / head.count, first = 5, last = fields;
    const float* cell = &x.at(pixel, anchor * fields);
    float objectness = probability(cell[4], head);
    if (!(objectness >= conf)) return;
    if (!multi_label) {
        for (int field = 6; field < fields; field++)
            if (cell[field] > cell[first]) first = field;
        last = first + 1;
    }
    float cx = (pixel % x.width + centre(cell[0], head)) * head.stride_x;
    float cy = (pixel / x.width + centre(cell[1], head)) * head.stride_y;
    float half_w = growth(cell[2], head) * head.anchors[2 * anchor] / 2;
    float half_h = growth(cell[3], head) * head.anchors[2 * anchor + 1] / 2;
    for (int field = first; field < last; field++) {
        float score = objectness * probability(cell[field], head);
        int slot = score >= conf ? atomicAdd(found, 1) : capacity;
        if (slot >= capacity) continue;
        float* row = rows + 6 * (Index)slot;
        row[0] = cx - half_w, row[1] = cy - half_h, row[2] = cx + half_w, row[3] = cy + half_h;
        row[4] = score, row[5] = field - 5, ordinals[slot] = first_ordinal + (Index)number * fields + field;
    }
}
