// The baseline NMS: scalar loops that remove the suppressed spans and find the next highest score in one pass.
#include <math.h>
#include <stdint.h>

typedef struct {
  float start, end, score;
} Span;

// Moves the kept spans to the front in descending order of score, and returns their count. sigma = 0 means hard NMS.
int64_t suppress_spans(Span* spans, int64_t span_count, float iou_threshold, float sigma, float min_score,
                       int64_t max_spans) {
  int64_t best_idx = 0, kept_count = 0;
  for (int64_t i = 1; i < span_count; ++i) best_idx = spans[i].score > spans[best_idx].score ? i : best_idx;
  while (kept_count < span_count && kept_count < max_spans) {
    const Span kept_span = spans[best_idx];
    spans[best_idx] = spans[kept_count];
    spans[kept_count++] = kept_span;
    int64_t write_idx = best_idx = kept_count;
    float max_score = -INFINITY;
    for (int64_t read_idx = kept_count; read_idx < span_count; ++read_idx) {
      Span span = spans[read_idx];
      const float intersection = (span.end < kept_span.end ? span.end : kept_span.end) -
                                 (span.start > kept_span.start ? span.start : kept_span.start);
      if (intersection > 0) {
        const float iou = intersection / (span.end - span.start + kept_span.end - kept_span.start - intersection);
        if (sigma > 0) span.score *= expf(-iou * iou / sigma);
        if (sigma == 0 && iou > iou_threshold) continue;
      }
      if (sigma > 0 && span.score < min_score) continue;
      if (span.score > max_score) max_score = span.score, best_idx = write_idx;
      spans[write_idx++] = span;
    }
    span_count = write_idx;
  }
  return kept_count;
}
