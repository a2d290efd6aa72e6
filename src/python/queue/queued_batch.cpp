#include "python/queue/queued_batch.h"

#include "python/base/gil.h"

namespace mtc {

QueuedBatch::~QueuedBatch() {
  let_go(error);
  let_go(batch);
}

int QueuedBatch::traverse(visitproc visit, void* arg) const {
  Py_VISIT(batch.ptr());
  Py_VISIT(error.ptr());
  return copy ? copy->traverse(visit, arg) : 0;
}

}  // namespace mtc
