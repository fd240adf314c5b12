"""Settings whose signed bytes stay the same when a later version adds a field."""

from typing import Any, ClassVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    model_serializer,
)


def option(default: Any, meaning: str, **limits: Any) -> Any:
    """A setting that is also a keyword in Python and an option of the command, whose help shows `meaning`."""
    return Field(default, description=meaning, **limits)


class Signable(BaseModel):
    """A table of settings. To add a field, give it a default that means what earlier runs did.

    `always_signed` names the fields of format 1, which are written out even at their defaults. It never
    grows: any other field enters the signed bytes only when it differs from its default.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    always_signed: ClassVar[tuple[str, ...]] = ()

    def signed_json(self, *, exclude: Any = None) -> bytes:
        """The JSON to sign or hash. `exclude` names fields to leave out, as in `model_dump_json`."""
        return self.model_dump_json(exclude=exclude, context="signed").encode()

    @model_serializer(mode="wrap")
    def _serialize(self, serialize: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        values = serialize(self)
        if info.context == "signed":
            for name, field in type(self).model_fields.items():
                default = field.get_default(call_default_factory=True)
                if name not in self.always_signed and getattr(self, name) == default:
                    values.pop(name, None)
        return values
