"""The forms in which a reply holds an array: as JSON numbers, or as base64 of its bytes."""

import base64
import sys
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from ....kernels.batch import Floats
from ....models.errors import RequestError
from ..bodies import Body

_NARROW_TYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


class EncodingFields(Body):
    """The fields of a request that say how its reply holds arrays."""

    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"] = Field(
        "float32", description="The type of the numbers in base64."
    )
    endianness: Literal["native", "big", "little"] = Field(
        "native", description="The order of each number's bytes in base64."
    )

    def encoded(self, values: Floats) -> Floats | str:
        """An array in the form that the caller asked for. In base64, rows follow each other."""
        if self.encoding_format == "float":
            return values
        number_bytes = self._number_bytes(values.ravel()).reshape(values.size, -1)
        if self.endianness not in ("native", sys.byteorder):
            number_bytes = number_bytes[:, ::-1]
        return base64.b64encode(number_bytes.tobytes()).decode()

    def _number_bytes(self, values: Floats) -> NDArray[np.uint8]:
        """The bytes of the numbers as `embed_dtype`. Raises RequestError if one overflows."""
        if self.embed_dtype == "float32":
            return values.view(np.uint8)
        dtype, largest = _NARROW_TYPES[self.embed_dtype], float(np.abs(values).max())
        if largest > torch.finfo(dtype).max:
            raise RequestError(
                f"{self.embed_dtype} cannot hold the result, which reaches {largest:g}. "
                "Ask for float32.",
                "embed_dtype",
            )
        return torch.tensor(values).to(dtype).view(torch.uint8).numpy()
