package moe

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/accuracy"
	"github.com/moe/moe/internal/tensorfile"
	"github.com/moe/moe/models"
)

const ernieVL = "testdata/models/ernie4_5_vl_moe"

func TestOpenGivesTheModelsOwnOutput(t *testing.T) {
	file := must(tensorfile.Open(filepath.Join(ernieVL, "case.safetensors")))
	l := must(Open(nil, ernieVL, FirstLayer))
	r := must(l.Run(t.Context(), Input{
		X: must(must(file.Tensor("input")).Float32s()), Types: must(must(file.Tensor("token_type")).Int32s()),
	}))
	_, err := accuracy.Check(r.Y, must(must(file.Tensor("output")).Float32s()), l.Hidden(), 1e-5)
	require.NoError(t, err)
	require.NoError(t, l.Close())
	require.NoError(t, file.Close())
}

func TestOpenNamesWhatIsMissing(t *testing.T) {
	_, err := Open(nil, filepath.Join(t.TempDir(), "absent"), FirstLayer)
	require.ErrorContains(t, err, "absent")
	_, err = Open(nil, ernieVL, 99)
	require.ErrorContains(t, err, "99")
}

func TestClosingTheCheckpointUnderALayerIsAnError(t *testing.T) {
	model := must(models.Open(ernieVL, models.Options{}))
	l := must(New(nil, must(model.Layer(model.Layers()[0]))))
	require.NoError(t, model.Close())
	_, err := l.Run(t.Context(), Input{X: noise(1, l.Hidden())})
	assert.ErrorIs(t, err, experts.ErrClosed)
}
