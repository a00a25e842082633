"""The sampling options of the HTTP API and of the Python class, with their ranges."""

from typing import Any

from pydantic import BaseModel, Field


class SamplingFields(BaseModel, allow_inf_nan=False):
    temperature: float | None = Field(None, ge=0, le=1e6)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)

    def sampling(self, *others: str) -> dict[str, Any]:
        """Those that the caller set, with a subclass's `others`."""
        return self.model_dump(include={*SamplingFields.model_fields, *others}, exclude_none=True)
