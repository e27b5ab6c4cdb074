#include "cpu/reader/routes.h"

#include <errno.h>
#include <stdint.h>
#include <unistd.h>

// These are CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX and ..._TO_OWNER of cuda.h.
enum { FLUSH_CURRENT_CONTEXT = 0, FLUSH_TO_OWNER = 100 };

long long read_to_host(void* context, long long handle, long long target, long long nbytes,
                       long long file_offset) {
    void* address = (void*)((uintptr_t)context + target);
    const size_t aligned_bytes = (nbytes + READ_ALIGNMENT - 1) / READ_ALIGNMENT * READ_ALIGNMENT;
    const ssize_t bytes_read = pread((int)handle, address, aligned_bytes, file_offset);
    return bytes_read < 0 ? -errno : bytes_read;
}

long long read_with_cufile(void* context, long long handle, long long target, long long nbytes,
                           long long file_offset) {
    const struct CuFileRoute* route = context;
    int status = route->set_context(route->cuda_context);
    if (status) {
        return -(CUDA_ERROR_BASE + status);
    }

    errno = 0;
    const ssize_t result = route->read((void*)handle, route->allocation, nbytes, file_offset,
                                       route->pool_offset + target);
    if (result == -1) {  // The file system failed. Other negative results are cuFile's own codes.
        return errno ? -errno : -EIO;
    }
    if (result > 0 && route->flush_writes) {
        status = route->flush_writes(FLUSH_CURRENT_CONTEXT, FLUSH_TO_OWNER);
    }
    return status ? -(CUDA_ERROR_BASE + status) : result;
}
