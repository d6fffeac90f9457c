"""A backend and a place of your own: any OpenCL device, through pyopencl.

Without a device, PoCL makes one of the CPU: `apt install pocl-opencl-icd`.
"""

import numpy as np

from pytest_opverify import Backend, PlaceUnavailable


class OpenCL(Backend):
    name = package = "pyopencl"

    def load(self):
        import pyopencl.array  # Only now: a run without OpenCL cases should not pay for it.

        self.cl = pyopencl
        return pyopencl.VERSION_TEXT

    def extra_kinds(self):
        return ["opencl"]

    def devices(self):
        try:
            return [d for platform in self.cl.get_platforms() for d in platform.get_devices()]
        except self.cl.Error as error:
            raise PlaceUnavailable(f"there is no OpenCL driver: {error}") from None

    def device(self, kind, index):
        if kind != "opencl":
            raise PlaceUnavailable("its devices are the place opencl")
        if index >= len(self.devices()):
            raise PlaceUnavailable(f"OpenCL finds {len(self.devices())} devices")
        return self.cl.CommandQueue(self.cl.Context([self.devices()[index]]))

    def device_count(self, kind):
        return len(self.devices())

    def device_name(self, place):
        return f"{place.native.device.name} on {place.native.device.platform.name}"

    def place_dtypes(self, place):
        extensions = place.native.device.extensions
        optional = {"float16": "cl_khr_fp16", "float64": "cl_khr_fp64"}
        return ["int32", "int64", "float32", *(d for d, e in optional.items() if e in extensions)]

    def is_tensor(self, value):
        return isinstance(value, self.cl.array.Array)

    def to_tensor(self, array, place):
        return self.cl.array.to_device(place.native, np.array(array, order="C"))

    def to_numpy(self, tensor, place):
        if tensor.context != place.native.context:
            place.report_fallback("a result lies in another OpenCL context")
        place.native.finish()
        return tensor.get()


def pytest_opverify_backends():
    return [OpenCL()]
