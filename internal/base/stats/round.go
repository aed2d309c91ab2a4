package stats

import "math"

// Round keeps three digits of a figure, which is more than a short test can vouch for.
func Round(figure float64) float64 {
	if figure <= 0 {
		return 0
	}
	decimals := 2 - int(math.Floor(math.Log10(figure)))
	if decimals < 0 { // a negative power of ten is not exact
		return math.Round(figure/math.Pow10(-decimals)) * math.Pow10(-decimals)
	}
	return math.Round(figure*math.Pow10(decimals)) / math.Pow10(decimals)
}
