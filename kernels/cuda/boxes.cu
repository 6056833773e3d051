// Box overlap and suppression, by the rules of kernels/reference/boxes.py.
#include "common.cuh"

enum Overlap { IOU, IOA, GIOU, DIOU, CIOU, EIOU, SIOU, MPDIOU, SHAPE_IOU, NWD, ROTATED, PROBIOU };
struct Measure { int kind; float alpha, inner, constant; };

__device__ inline float ratio(float a, float b) { return b > 0 ? a / b : 0; }
// __fmul_rn never fuses with a later sum: suppression must round alike on every back end.
__device__ inline float square(float x) { return __fmul_rn(x, x); }
__device__ inline float norm2(float x, float y) { return square(x) + square(y); }
__device__ inline float rise(float x) { return 1 - expf(-x); }

struct Box {
    float x1, y1, x2, y2;
    __device__ float width() const { return fmaxf(x2 - x1, 0); }
    __device__ float height() const { return fmaxf(y2 - y1, 0); }
    __device__ float area() const { return __fmul_rn(width(), height()); }
    __device__ Box scaled(float factor) const {
        float dx = width() * (factor - 1) / 2, dy = height() * (factor - 1) / 2;
        return {x1 - dx, y1 - dy, x2 + dx, y2 + dy};
    }
};

__device__ inline Box box_at(const float* p) { return {p[0], p[1], p[2], p[3]}; }
__device__ inline Box hull(Box a, Box b) {
    return {fminf(a.x1, b.x1), fminf(a.y1, b.y1), fmaxf(a.x2, b.x2), fmaxf(a.y2, b.y2)};
}
__device__ inline float shared_area(Box a, Box b) {
    return Box{fmaxf(a.x1, b.x1), fmaxf(a.y1, b.y1), fminf(a.x2, b.x2), fminf(a.y2, b.y2)}.area();
}
__device__ inline float union_area(Box a, Box b) { return a.area() + b.area() - shared_area(a, b); }
__device__ inline float iou(Box a, Box b) { return ratio(shared_area(a, b), union_area(a, b)); }
__device__ inline float shift_x(Box a, Box b) { return ((a.x1 - b.x1) + (a.x2 - b.x2)) / 2; }
__device__ inline float shift_y(Box a, Box b) { return ((a.y1 - b.y1) + (a.y2 - b.y2)) / 2; }
__device__ inline float distance(Box a, Box b) {
    return ratio(norm2(shift_x(a, b), shift_y(a, b)), norm2(hull(a, b).width(), hull(a, b).height()));
}

__device__ inline float upright(Box a, Box b, Measure how) {
    float wide = hull(a, b).width(), tall = hull(a, b).height(), enclosing = hull(a, b).area();
    float dx = shift_x(a, b), dy = shift_y(a, b), dw = a.width() - b.width(), dh = a.height() - b.height();
    float unlike_w = ratio(fabsf(dw), fmaxf(a.width(), b.width()));
    float unlike_h = ratio(fabsf(dh), fmaxf(a.height(), b.height()));
    float gain = how.inner == 1 ? iou(a, b) : iou(a.scaled(how.inner), b.scaled(how.inner));
    float first = 0, second = 0, third = 0;  // penalties
    switch (how.kind) {
    case IOA: gain = ratio(shared_area(a, b), b.area()); break;
    case NWD: gain = expf(-sqrtf(norm2(dx, dy) + norm2(dw, dh) / 4) / how.constant); break;
    case GIOU: first = ratio(fmaxf(enclosing - union_area(a, b), 0), enclosing); break;
    case DIOU: first = distance(a, b); break;
    case CIOU: {
        float aspect = square((atan2f(b.width(), b.height()) - atan2f(a.width(), a.height())) * (2 / 3.14159265f));
        first = distance(a, b), second = aspect * ratio(aspect, 1 - iou(a, b) + aspect);
        break;
    }
    case EIOU: first = distance(a, b), second = square(ratio(dw, wide)), third = square(ratio(dh, tall)); break;
    case SIOU: {
        float gamma = 2 - ratio(2 * fabsf(dx * dy), norm2(dx, dy));
        float apart = rise(gamma * square(ratio(dx, wide))) + rise(gamma * square(ratio(dy, tall)));
        first = (apart + norm2(square(rise(unlike_w)), square(rise(unlike_h)))) / 2;
        break;
    }
    case MPDIOU: first = (norm2(a.x1 - b.x1, a.y1 - b.y1) + norm2(a.x2 - b.x2, a.y2 - b.y2)) / how.constant; break;
    case SHAPE_IOU: {
        float across = powf(b.width(), how.constant), k = 2 * ratio(across, across + powf(b.height(), how.constant));
        first = ratio((2 - k) * dx * dx + k * dy * dy, norm2(wide, tall));
        second = norm2(square(rise((2 - k) * unlike_w)), square(rise(k * unlike_h))) / 2;
    }
    }
    if (how.alpha == 1) return gain - first - second - third;
    return powf(gain, how.alpha) - powf(first, how.alpha) - powf(second, how.alpha) - powf(third, how.alpha);
}

// Rotated boxes are centre, size and angle. In b's own frame, a's outline is clipped against b's four straight edges.
__device__ inline double clipped_area(const float* a, const float* b) {
    double points[2][16][2], dx = (double)a[0] - b[0], dy = (double)a[1] - b[1], back = b[4], turn = a[4] - back;
    double cos_turn = cos(turn), sin_turn = sin(turn), cos_back = cos(back), sin_back = sin(back), twice = 0;
    int count = 4;
    for (int corner = 0; corner < 4; corner++) {
        double u = a[2] * (corner == 1 || corner == 2 ? 0.5 : -0.5), v = a[3] * (corner > 1 ? 0.5 : -0.5);
        points[0][corner][0] = u * cos_turn - v * sin_turn + dx * cos_back + dy * sin_back;
        points[0][corner][1] = u * sin_turn + v * cos_turn - dx * sin_back + dy * cos_back;
    }
    for (int edge = 0; edge < 4; edge++) {
        int axis = edge / 2, sign = 1 - edge % 2 * 2, kept = 0;
        auto next = points[1 - edge % 2];
        for (int i = 0; i < count && kept < 15; i++) {
            const double *p = points[edge % 2][i], *q = points[edge % 2][(i + 1) % count];
            double room_p = b[2 + axis] / 2 - sign * p[axis], room_q = b[2 + axis] / 2 - sign * q[axis];
            if (room_p >= 0) next[kept][0] = p[0], next[kept++][1] = p[1];
            if ((room_p >= 0) == (room_q >= 0)) continue;
            double along = room_p / (room_p - room_q);
            next[kept][0] = p[0] + (q[0] - p[0]) * along, next[kept++][1] = p[1] + (q[1] - p[1]) * along;
        }
        count = kept;
    }
    for (int i = 0, j = count - 1; i < count; j = i++)
        twice += points[0][i][0] * points[0][j][1] - points[0][i][1] * points[0][j][0];
    return fabs(twice) / 2;
}

__device__ inline double turned(const float* a, const float* b, int kind) {
    if (!(a[2] > 0 && a[3] > 0 && b[2] > 0 && b[3] > 0)) return 0;
    double area_a = (double)a[2] * a[3], area_b = (double)b[2] * b[3], xx = 0, yy = 0, xy = 0;
    if (kind == ROTATED) {
        double shared = clipped_area(a, b);
        return shared / (area_a + area_b - shared);
    }
    for (int i = 0; i < 2; i++) {
        const float* box = i ? b : a;
        double wide = (double)box[2] * box[2] / 12, tall = (double)box[3] * box[3] / 12;
        double c = cos((double)box[4]), s = sin((double)box[4]);
        xx += wide * c * c + tall * s * s, yy += wide * s * s + tall * c * c, xy += (wide - tall) * s * c;
    }
    double dx = (double)a[0] - b[0], dy = (double)a[1] - b[1], joint = xx * yy - xy * xy;
    double apart = (xx * dy * dy + yy * dx * dx - 2 * xy * dx * dy) / (4 * joint);
    return 1 - sqrt(1 - exp(-fmax(apart + log(36 * joint / (area_a * area_b)) / 2, 0.0)));
}

// A thread per result. `columns` is the number of boxes in b, or 0 to pair the rows of a and b.
KERNEL upright_overlaps(const float* a, const float* b, Measure how, int columns, Index count, float* out) {
    Index n = thread_number(), i = columns ? n / columns : n, j = columns ? n % columns : n;
    if (n < count) out[n] = upright(box_at(a + 4 * i), box_at(b + 4 * j), how);
}

KERNEL turned_overlaps(const float* a, const float* b, Measure how, int columns, Index count, float* out) {
    Index n = thread_number(), i = columns ? n / columns : n, j = columns ? n % columns : n;
    if (n < count) out[n] = powf(turned(a + 5 * i, b + 5 * j, how.kind), how.alpha);
}

// Suppression works on rows of x1, y1, x2, y2, score and class, whose count is in device memory so that it can follow
// `decode` within one graph. Classes are compared bit for bit. A row that is not finite counts as the worst.
__device__ inline float score_of(const float* rows, Index index) {
    const float* row = rows + 6 * index;
    bool finite = isfinite(row[0]) && isfinite(row[1]) && isfinite(row[2]) && isfinite(row[3]) && isfinite(row[4]);
    return finite ? row[4] : MINUS_INFINITY;
}

// A thread per row counts the rows that come before it. Without ordinals, ties go by index.
KERNEL rank_boxes(const float* rows, const Index* ordinals, const int* found, int capacity, int* order, int* alive) {
    int count = min(*found, capacity), own = thread_number(), before = 0;
    if (own >= count) return;
    float score = score_of(rows, own);
    for (int i = 0; i < count; i++) {
        float other = score_of(rows, i);
        before += other > score || (other == score && (ordinals ? ordinals[i] < ordinals[own] : i < own));
    }
    order[before] = own, alive[before] = score > MINUS_INFINITY;
}

// One block. Its threads test a survivor against all later boxes, then meet before going on to the next.
KERNEL __launch_bounds__(512, 1) strike_out(
    const float* rows, const int* found, int capacity, const int* order, volatile int* alive, const bool* suppressors,
    float threshold, double beta, int agnostic, int* kept, int* kept_count
) {
    int count = min(*found, capacity), survivors = 0;
    for (int rank = 0; rank < count; rank++) {
        const float* own = rows + 6 * (Index)order[rank];
        bool standing = alive[rank];
        if (standing && threadIdx.x == 0) kept[survivors++] = order[rank];
        if (!(suppressors ? suppressors[order[rank]] : standing)) continue;
        for (int later = rank + 1 + threadIdx.x; later < count; later += blockDim.x) {
            const float* other = rows + 6 * (Index)order[later];
            if (!alive[later] || (!agnostic && __float_as_int(own[5]) != __float_as_int(other[5]))) continue;
            float overlap = iou(box_at(own), box_at(other));
            if (beta && overlap > threshold) overlap -= (float)pow((double)distance(box_at(own), box_at(other)), beta);
            if (overlap > threshold) alive[later] = 0;
        }
        __syncthreads();
    }
    if (threadIdx.x == 0) *kept_count = survivors;
}
