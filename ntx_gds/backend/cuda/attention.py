from ntx_gds.backend.cuda.ops import CudaOps


class CudaAttentionOps(CudaOps):
    pass
