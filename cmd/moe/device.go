package main

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/schollz/progressbar/v3"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/experts/reference"
	"github.com/moe/moe/internal/bench"
	"github.com/moe/moe/internal/describe"
)

// deviceFlags chooses where the work runs.
type deviceFlags struct {
	Device   string `default:"${device=auto}" enum:"auto,cuda,cpu,reference" group:"Device" help:"Where to run: ${enum}."`
	Threads  uint16 `group:"Device" help:"Threads of the cpu device (default: all cores)." placeholder:"N"`
	Portable bool   `group:"Device" help:"On cuda, use the kernels for sm_80 and later even on Hopper."`
}

// device is an open device.
type device struct {
	*experts.Device
	gpu *bench.GPU // nil on the host
	bar atomic.Pointer[progressbar.ProgressBar]
}

func (f deviceFlags) open(c console) (d *device, err error) {
	if f.Portable && f.Device != "auto" && f.Device != "cuda" {
		return nil, usageError{errors.New("--portable is for --device cuda")}
	}
	d = &device{}
	switch f.Device {
	case "reference":
		d.Device = reference.Open()
	case "cpu":
		err = d.openCPU(f)
	case "cuda":
		err = d.openCUDA(f)
	default:
		why := "a GPU is usable"
		if err = d.openCUDA(f); err != nil {
			why, err = "no GPU is usable: "+err.Error(), d.openCPU(f)
		}
		if err == nil {
			c.note("moe: using %v, as %s", d.Device, printable(why))
		}
	}
	if err != nil {
		return nil, fmt.Errorf("--device %s: %w", f.Device, err)
	}
	return d, nil
}

func (d *device) openCPU(f deviceFlags) (err error) {
	d.Device, err = cpu.Open(cpu.Options{Threads: int(f.Threads)})
	return err
}

// placed is a layer on a device of its own.
type placed struct{ *moe.Layer }

// place opens the device and loads a layer on it.
func (f deviceFlags) place(c console, spec experts.Spec) (placed, error) {
	d, err := f.open(c)
	if err != nil {
		return placed{}, err
	}
	layer, err := d.load(c, spec)
	if err != nil {
		return placed{}, errors.Join(err, d.Close())
	}
	return placed{layer}, nil
}

func (p placed) Close() error { return errors.Join(p.Layer.Close(), p.Device().Close()) }

func (d *device) load(c console, spec experts.Spec) (*moe.Layer, error) {
	defer d.loading(c, describe.Spec(spec).Bytes)()
	return moe.New(d.Device, spec)
}
