"""The decoder as a transformers model: Auto classes, `generate`, `save_pretrained` and the Trainer work."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel, initialization
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .blocks import DecoderLayer
from .config import SITES, LowRankConfig
from .context import Context, ForwardPass, ShardAccessor
from .errors import UserError
from .formulas import call_unfused, get_accum_dtype
from .local_attention import Documents, PackedDocuments
from .loss import IGNORE_INDEX, Head, shift_labels
from .norms import RMSNorm
from .positions import Positions
from .projections import Projection

# transformers renamed the field between releases that we support.
_CACHE_FIELD = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


def _compute_loss_from_logits(logits: Tensor, targets: Tensor, count: Tensor | float | None, z_loss: float) -> Tensor:
    """Compute the loss of `compute_tiled_loss` from full `logits`, for a head that an adapter has replaced."""
    logits = logits.flatten(0, -2).to(get_accum_dtype(logits.dtype))
    targets = targets.flatten().to(logits.device)
    is_valid = targets != IGNORE_INDEX
    loss_sum = F.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="sum")
    if z_loss:
        loss_sum = loss_sum + z_loss * (logits.logsumexp(-1).square() * is_valid).sum()
    count = torch.as_tensor(is_valid.sum() if count is None else count, device=loss_sum.device)
    return loss_sum / torch.where(count > 0, count, 1)


class LowRankPreTrainedModel(PreTrainedModel):
    """Weight initialization, and the capability flags that transformers and vLLM read by name."""

    config_class = LowRankConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar = ["DecoderLayer"]
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True
    _can_compile_fullgraph = True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Projection):
            module.init_parameters(self.config)
        elif isinstance(module, RMSNorm):
            initialization.ones_(module.weight)
        elif isinstance(module, nn.Embedding) and self.config.embedding_init_std is not None:
            initialization.normal_(module.weight, std=self.config.embedding_init_std)
        elif isinstance(module, nn.Embedding | nn.Linear):
            initialization.normal_(module.weight, std=self.config.initializer_range)


class LowRankModel(LowRankPreTrainedModel):
    """The embedding, the decoder layers and the final norm."""

    def __init__(self, config: LowRankConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers: Any = nn.ModuleList(DecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config)
        # recompute(model, embeddings, context) returns the ForwardPass of each call that records gradients.
        self.recompute: Any = None
        self.shards = ShardAccessor()
        self.last_fuse = call_unfused
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        cache: Cache | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        document_lengths: Documents | PackedDocuments | None = None,
        **options: Any,
    ) -> BaseModelOutputWithPast | tuple[Any, ...]:
        """`document_lengths` masks each sequence's packed documents from each other, like restarting `position_ids`."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        embeddings = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        training = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.parameters())
        if training and not embeddings.requires_grad:
            # ZeRO-3 reduces a layer's gradients when the gradient of its input arrives.
            embeddings = embeddings.detach().requires_grad_()
        if _CACHE_FIELD != "cache" and cache is not None and not isinstance(cache, Cache):
            options["cache"], cache = cache, None  # in these releases the attention function updates a paged cache
        cache = past_key_values if cache is None else cache
        if use_cache is None:
            use_cache = self.config.use_cache and not training
        if use_cache and cache is None and not (training and self.training):
            cache = DynamicCache(config=self.config)
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        if output_attentions or (output_attentions is None and self.config.output_attentions):
            if (implementation := self.config._attn_implementation) != "eager":
                raise ValueError(f"output_attentions needs attn_implementation='eager', not {implementation!r}.")
            options["attention_weights"] = []

        device = embeddings.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else embeddings.dtype
        # Casts are explicit from here on, so that backward can repeat them whatever autocast's state is then.
        with torch.autocast(device, enabled=False):
            positions = Positions.from_batch(
                self.config, embeddings, attention_mask, position_ids, cache, dtype, document_lengths, options
            )
            if self.config.kind.factored:
                context = Context(positions, dtype, get_accum_dtype(dtype), get_accum_dtype(dtype))
            else:
                context = Context(positions, dtype, embeddings.dtype, dtype)
            managed = self.recompute is not None and training and cache is None and "attention_weights" not in options
            forward_pass = self.recompute(self, embeddings, context) if managed else ForwardPass(context)
            state, layer_inputs = (embeddings,), []
            for layer in self.layers:
                if output_hidden_states:
                    layer_inputs.append(state[0])
                state = layer(*state, forward_pass=forward_pass)
            hidden = self.norm(state[0], dtype, forward_pass.context.fuse)
        hidden_states = (*layer_inputs, hidden) if output_hidden_states else None
        self.last_fuse = forward_pass.context.fuse if managed else call_unfused  # the loss is fused if the layers were
        attentions = tuple(options["attention_weights"]) if "attention_weights" in options else None
        result = BaseModelOutputWithPast(
            last_hidden_state=hidden, hidden_states=hidden_states, attentions=attentions, **{_CACHE_FIELD: cache}
        )
        return result.to_tuple() if return_dict is False else result


class LowRankForCausalLM(LowRankPreTrainedModel, GenerationMixin):
    """`LowRankModel` with an output head and the next-token loss."""

    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: LowRankConfig) -> None:
        super().__init__(config)
        self.model = LowRankModel(config)
        self.lm_head = Head(config.hidden_size, config.vocab_size, bias=False)
        # The Trainer shifts smoothed labels only for the classes that are registered here by name.
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault(config.model_type, LowRankForCausalLM.__name__)
        self.post_init()

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        """Set the head. `resize_token_embeddings` passes a plain Linear, which cannot compute the tiled loss."""
        if type(new_embeddings) is nn.Linear and new_embeddings.bias is None:
            new_embeddings.__class__ = Head
        self.lm_head = new_embeddings  # type: ignore[assignment]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Cache | None = None,
        skip_logits: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        """As in transformers. With `recompute` set, training with `labels` returns no logits; see `skip_logits`."""
        if labels is not None and use_cache is None:
            use_cache = False
        outputs = self.model(
            input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, use_cache, cache=cache, **kwargs
        )
        hidden, loss, logits = outputs.last_hidden_state, None, None
        targets = kwargs.get("shift_labels", None if labels is None else shift_labels(labels))
        if targets is not None:
            if targets.shape != hidden.shape[:-1]:
                raise ValueError(f"labels have shape {tuple(targets.shape)}, the input {tuple(hidden.shape[:-1])}.")
            z_loss = self.config.z_loss if self.training else 0.0
            count = kwargs.get("num_items_in_batch")
            if isinstance(self.lm_head, Head):
                loss = self.lm_head(hidden, targets, count=count, z_loss=z_loss, fuse=self.model.last_fuse)
            else:
                loss = _compute_loss_from_logits(self.lm_head(hidden), targets, count, z_loss)
        if skip_logits is None:
            skip_logits = self.training and loss is not None and self.model.recompute is not None
        if not skip_logits:
            token_slice = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            logits = self.lm_head(hidden[:, token_slice])
        result = CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            **{_CACHE_FIELD: outputs.get(_CACHE_FIELD)},
        )
        return result.to_tuple() if return_dict is False else result

    def get_beta_parameters(self) -> list[Tensor]:
        if not self.config.kind.cross_layer:
            raise UserError(f"Only crnet models have β; projection is {self.config.projection!r}.")
        return [projection.beta for layer in self.model.layers[1:] for projection in layer.get_projections()]

    def get_betas(self) -> Tensor:
        """Return β as [layers − 1, 7], in the order q, k, v, o, gate, up, down. Under ZeRO-3 all ranks call it."""
        gathered = self.model.shards.gather_parameters(self.get_beta_parameters())
        betas = torch.cat(gathered).detach() if gathered else torch.empty(0)
        return betas.to(get_accum_dtype(betas.dtype)).view(len(self.model.layers) - 1, len(SITES))

    @torch.no_grad()
    def set_betas(self, betas: Tensor) -> None:
        """Set β from `betas` [layers − 1, 7], ordered as by `get_betas`. Under ZeRO-3 all ranks call it."""
        parameters, shape = self.get_beta_parameters(), (len(self.model.layers) - 1, len(SITES))
        betas = torch.as_tensor(betas)
        if betas.shape != shape or not betas.isfinite().all():
            raise UserError(f"betas must be finite and of shape {shape}; got shape {tuple(betas.shape)}.")
        for parameter, value in zip(parameters, betas.flatten(), strict=True):
            self.model.shards.assign_parameter(parameter, value.view(1))
