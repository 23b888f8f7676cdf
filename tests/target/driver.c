// A CUDA driver that runs a launch on the emulated warps. It is compiled against the real cuda.h, so what it reads is
// what a real driver would. `emulated` is set by the test, and `seen` tells it what was asked for.

#include <cuda.h>
#include <string.h>

void (*emulated)(unsigned, unsigned, unsigned, void **);
long long seen[6];

static CUresult load(CUmodule *module, const void *image) {
    *module = (CUmodule)16;
    return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

static CUresult find(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)32;
    return module == (CUmodule)16 && !strcmp(name, "experts") ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

static CUresult allow(CUfunction function, CUfunction_attribute attribute, int value) {
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) seen[0] = value;
    return CUDA_SUCCESS;
}

static CUresult launch(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    if (function != (CUfunction)32 || extra || config->sharedMemBytes > seen[0]) return CUDA_ERROR_INVALID_VALUE;
    seen[1] = config->blockDimX * config->blockDimY * config->blockDimZ * config->gridDimZ;
    seen[2] = (long long)config->hStream, seen[3] = config->numAttrs;
    if (config->numAttrs) {
        seen[4] = config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        seen[5] = config->attrs->value.programmaticStreamSerializationAllowed;
    }
    emulated(config->gridDimX, config->gridDimY, config->sharedMemBytes, arguments);
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress_v2(const char *name, void **out, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *found) {
    *out = !strcmp(name, "cuModuleLoadData")      ? (void *)load
           : !strcmp(name, "cuModuleGetFunction") ? (void *)find
           : !strcmp(name, "cuFuncSetAttribute")  ? (void *)allow
           : !strcmp(name, "cuLaunchKernelEx")    ? (void *)launch
                                                  : NULL;
    return CUDA_SUCCESS;
}
