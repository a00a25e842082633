"""The one decoder, which runs a `DecoderSpec` on a back end. Start at `decoder.py`."""
