from ntx_gds.backend.cuda.ops import CudaOps


class CudaDeltaOps(CudaOps):
    pass
