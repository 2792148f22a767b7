package offload_test

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/synthetic"
	"github.com/moe/moe/internal/testkit/mock"
	"github.com/moe/moe/mask"
	"github.com/moe/moe/models"
	"github.com/moe/moe/offload"
	"github.com/moe/moe/router"
)

// ways are those in which an absent expert can be served.
var ways = map[string]offload.Options{
	"on the CPU":        {CPUTokens: math.MaxInt},
	"uploaded":          {CPUTokens: -1},
	"uploaded unpinned": {CPUTokens: -1, Pinned: -1},
}

func TestEveryAmountOfRoomMatchesTheResidentLayer(t *testing.T) {
	everywhere(t, func(r *rig) {
		for _, c := range []struct {
			typ  experts.Type
			size int
		}{{experts.F32, 24}, {experts.BF16, 40}, {experts.F16, 36}, {experts.Q4_K, 256}, {experts.MXFP4, 64}, {experts.F8E4M3, 128}} {
			specs := []experts.Spec{r.spec(c.typ, 4, c.size, c.size), r.spec(c.typ, 4, c.size, c.size)}
			shared := r.expert(c.typ, c.size, c.size)
			specs[1].Shared = &shared
			for room := range 9 {
				m := r.load(room, offload.Options{CPUTokens: 2}, specs...)
				fit, all := m.Room()
				require.Equal(r, [2]int{room, 8}, [2]int{fit, all}, c.typ)
				for _, tokens := range []int{1, 2, 7, 1} {
					m.routed(0, tokens)
					m.routed(1, tokens)
				}
				if stats := m.Stats(); room < 8 {
					require.Equal(r, 2*2*11, stats.Hits+stats.Misses)
					require.Equal(r, room == 0, stats.CPUSlots == 2*2*11)
				}
			}
		}
	})
}

func TestALayerWithoutRoutersReplaysItsSlots(t *testing.T) {
	everywhere(t, func(r *rig) {
		spec := r.spec(experts.F32, 4, 24, 24)
		spec.Routers = nil
		m := r.load(2, offload.Options{CPUTokens: 2}, spec)
		m.run(0, m.replay(2, 3, -1))
		m.run(0, m.replay(2, 0, 1, 2, 3, -1, 3))
		_, err := m.Layers()[0].Run(r.Context(), m.replay(1, 4))
		require.ErrorAs(r, err, new(*mask.IDError))
	})
}

func TestEveryPlacementByHandMatchesTheResidentLayer(t *testing.T) {
	everywhere(t, func(r *rig) {
		for _, typ := range []experts.Type{experts.BF16, experts.Q8_0} {
			spec := r.spec(typ, 4, 32, 32)
			for choice := range 81 {
				places := []offload.Place{offload.Place(choice % 3), offload.Place(choice / 3 % 3), offload.Place(choice / 9 % 3), offload.Place(choice / 27)}
				count := func(p offload.Place) int {
					return len(slices.DeleteFunc(slices.Clone(places), func(q offload.Place) bool { return p != q }))
				}
				m := r.load(min(count(offload.OnGPU)+1, 4), offload.Options{CPUTokens: 1, Place: func(_, id int) offload.Place { return places[id] }}, spec)
				m.run(0, m.replay(2, 0, 1, 2, 3))
				assert.Equal(r, count(offload.OnCPU), m.Stats().CPUSlots, places)
				m.run(0, m.replay(4, 3, 2, 1, 0))
				for id, place := range places {
					if m.Stats() != (offload.Stats{}) && place != offload.Cached {
						assert.Equal(r, place == offload.OnGPU, m.hit(0, int32(id)), places)
					}
				}
			}
		}
	})
}

func TestABatchMayNeedManyMoreExpertsThanFit(t *testing.T) {
	everywhere(t, func(r *rig) {
		spec := r.spec(experts.BF16, 96, 32, 16)
		for _, room := range []int{1, 3, 20, 60} {
			for _, pinned := range []int{0, -1, 40 * 3 * 32 * 16 * 2} {
				m := r.load(room, offload.Options{Pinned: pinned}, spec)
				for range 2 {
					before := m.Stats()
					used := slices.Compact(slices.Sorted(slices.Values(m.run(0, moe.Input{X: r.floats(1, 200*32)}).IDs)))
					uploads := m.Stats().Uploads - before.Uploads
					assert.GreaterOrEqual(r, uploads, len(used)-room)
					assert.LessOrEqual(r, uploads, 96-room, "no expert is uploaded twice, nor one that was present")
				}
				assert.Zero(r, m.Stats().CPUSlots)
			}
		}
	})
}

func TestOnlyTheExpertsOfABatchAreUploaded(t *testing.T) {
	m := onMock(t).load(2, ways["uploaded"], onMock(t).spec(experts.F32, 8, 8, 8))
	m.run(0, m.replay(2, 0, 5, 5, -1, 7, 5))
	assert.Equal(t, offload.Stats{Hits: 1, Misses: 4, Uploads: 2, UploadedBytes: 2 * 3 * 8 * 8 * 4}, m.Stats())
	assert.InDelta(t, 0.2, m.Stats().HitRate(), 1e-12)
}

func TestExpertsOfSeveralSizesShareTheBudget(t *testing.T) {
	everywhere(t, func(r *rig) {
		mixed := r.spec(experts.BF16, 8, 64, 64)
		mixed.Banks = []experts.Bank{{Experts: mixed.Banks[0].Experts[:2]}, {Identity: 2}, r.spec(experts.Q8_0, 4, 64, 32).Banks[0]}
		m := r.load(5, offload.Options{CPUTokens: 1}, mixed, r.spec(experts.BF16, 2, 64, 64), r.spec(experts.Q4_0, 2, 64, 32))
		fit, all := m.Room()
		assert.Equal(r, [2]int{5, 10}, [2]int{fit, all})
		for _, tokens := range []int{9, 1, 1, 30} {
			for layer := range 3 {
				m.routed(layer, tokens)
			}
		}
	})
}

func TestLoadingAnExpertLeavesItsNeighbourWhole(t *testing.T) {
	everywhere(t, func(r *rig) {
		for _, typ := range []experts.Type{experts.Q8_0, experts.BF16} {
			// No row is a multiple of a packed tile's columns, and BF16's are not even of 16 bytes.
			spec := r.spec(typ, 4, 288, map[bool]int{true: 96, false: 36}[typ.Quantized()])
			first := slices.Clone(must(spec.Banks[0].Experts[2].Gate.Weights.Bytes()))
			for _, options := range ways {
				for room := 1; room < 4; room++ {
					m := r.load(room, options, spec)
					for _, ids := range [][]int32{{1, 2}, {1, 2}, {2}, {0, 3}, {1}, {2}} {
						m.run(0, m.replay(len(ids), ids...))
					}
				}
			}
			assert.Equal(r, first, must(spec.Banks[0].Experts[2].Gate.Weights.Bytes()))
		}
	})
}

func TestLayersThatTakeTurnsInTwoSlotsGetTheirOwnExperts(t *testing.T) {
	everywhere(t, func(r *rig) {
		specs := []experts.Spec{r.spec(experts.BF16, 4, 32, 32), r.spec(experts.BF16, 4, 32, 32)}
		for name, options := range ways {
			m := r.load(2, options, specs...)
			for range 3 {
				m.run(0, m.replay(2, 0, 1))
				m.run(1, m.replay(2, 0, 1))
			}
			if options.CPUTokens < 0 {
				assert.GreaterOrEqual(r, m.Stats().Uploads, 6, name)
			}
		}
	})
}

func TestTheRoutersScaleCountsOnceWhereverTheExpertsAre(t *testing.T) {
	zeros := experts.Matrix{Weights: must(experts.Wrap(make([]float32, 64), 8, 8))}
	one := experts.Expert{Gate: zeros, Up: zeros, Down: experts.Matrix{Weights: zeros.Weights, Bias: slices.Repeat([]float32{1}, 8)}}
	spec := experts.Spec{
		Hidden: 8, Routers: []router.Router{{Experts: 2, TopK: 2, Scale: 1.5}}, Banks: []experts.Bank{{Experts: []experts.Expert{one, one}}},
	}
	everywhere(t, func(r *rig) {
		for name, options := range ways {
			for room := range 3 {
				got := r.load(room, options, spec).run(0, moe.Input{X: make([]float32, 8), Logits: []float32{0, 0}})
				assert.Equal(r, slices.Repeat([]float32{1.5}, 8), got.Y, fmt.Sprintf("room for %d, the rest %s", room, name))
			}
		}
	})
}

func TestLayersWithTheSameWeightsKeepTheirOwnBiases(t *testing.T) {
	everywhere(t, func(r *rig) {
		plain := r.spec(experts.BF16, 3, 32, 32)
		biased := func() experts.Spec {
			spec := plain
			spec.Banks = []experts.Bank{{Experts: slices.Clone(plain.Banks[0].Experts)}}
			for i := range 3 {
				spec.Banks[0].Experts[i].Down.Bias = r.floats(1, 32)
			}
			return spec
		}
		m := r.load(4, ways["uploaded"], plain, plain, biased(), biased())
		for layer := range 8 {
			m.routed(layer%4, 5)
		}
	})
}

func TestCheckpointsOnTheMockMatchWithRoomForFewExperts(t *testing.T) {
	r := newRig(t, (&mock.Backend{FastBus: true}).Open())
	for _, name := range []string{"ernie4_5_vl_moe", "longcat_flash", "deepseek_v3_fp8", "gpt_oss_mxfp4", "llama4", "qwen2_moe"} {
		checkpoint := must(models.Open("../testdata/models/"+name, models.Options{}))
		t.Cleanup(func() { assert.NoError(t, checkpoint.Close()) })
		spec := must(checkpoint.Layer(checkpoint.First()))
		m := r.load(3, offload.Options{CPUTokens: 2}, spec)
		for _, tokens := range []int{1, 2, 9, 1} {
			m.run(0, moe.Input{X: r.floats(1, tokens*spec.Hidden), Types: synthetic.Types(tokens, len(spec.Routers))})
		}
		assert.Positive(t, m.Stats().Misses, name)
	}
}

// features returns layers that take each way through the package: steps around the experts, groups that are not fused
// with the banks, and banks that cannot move.
func (r *rig) features() map[string]experts.Spec {
	const count, hidden, width = 6, 32, 16
	norm := func(n int) *experts.Norm { return &experts.Norm{Weights: r.floats(1, n), Epsilon: 1e-6} }
	all := map[string]experts.Spec{}
	for name, change := range map[string]func(s *experts.Spec){
		"ungated": func(s *experts.Spec) {
			s.Activation.Function, s.Shared = experts.ReLU2, nil
			for i := range count {
				s.Banks[0].Experts[i].Gate = experts.Matrix{}
			}
		},
		"a shared activation": func(s *experts.Spec) { s.SharedActivation = &experts.Activation{Function: experts.GELU} },
		"norms": func(s *experts.Spec) {
			s.RouterNorm, s.SharedNorm, s.OutputNorm = norm(hidden), norm(hidden), norm(hidden)
		},
		"latent": func(s *experts.Spec) {
			maps := r.expert(experts.BF16, hidden, width)
			s.Latent, s.Banks = &experts.Latent{In: maps.Up, Out: maps.Down}, r.spec(experts.BF16, count, width, 8).Banks
		},
		"weighted shared": func(s *experts.Spec) {
			s.WeightedShared = &experts.WeightedShared{Experts: []experts.Expert{*s.Shared}, RouterWeights: r.floats(0.1, hidden)}
		},
		"expert norms": func(s *experts.Spec) { s.ExpertNorm, s.Shared = norm(count*hidden), nil },
	} {
		spec := r.spec(experts.BF16, count, hidden, width)
		spec.Shared = new(r.expert(experts.BF16, hidden, width))
		change(&spec)
		all[name] = spec
	}
	return all
}

func TestEveryFeatureMatchesTheResidentLayerAndKeepsANaN(t *testing.T) {
	everywhere(t, func(r *rig) {
		for name, spec := range r.features() {
			for way, options := range ways {
				m := r.load(2, options, spec)
				for _, tokens := range []int{1, 9, 2, 140} {
					m.routed(0, tokens)
				}
				x := r.floats(1, 3*spec.Hidden)
				x[spec.Hidden] = float32(math.NaN())
				for i, v := range must(m.Layers()[0].Run(r.Context(), moe.Input{X: x})).Y {
					require.Equal(r, i/spec.Hidden == 1, math.IsNaN(float64(v)), "%s, %s: value %d", name, way, i)
				}
				stats := m.Stats()
				assert.Equal(r, 2*(1+9+2+140+2), stats.Hits+stats.Misses, "%s, %s", name, way)
				assert.Equal(r, name == "expert norms", stats.Hits == 0, "%s, %s", name, way)
			}
		}
	})
}

func TestExpertsThatCannotMoveCannotBePlacedOnTheGPUAlone(t *testing.T) {
	r := onMock(t)
	_, err := offload.New(r.dev, []experts.Spec{r.features()["expert norms"]}, offload.Options{Place: func(_, id int) offload.Place {
		return []offload.Place{offload.OnGPU, offload.OnCPU}[id%2]
	}})
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorContains(t, err, `keeping only some experts of "experts" on the device`)
}
