"""Benchmark text is made of these common English words. Most are one token in most tokenizers."""

WORDS = """
    able across after air animal answer apple arm autumn baby bag ball bank basket beach bear bed
    bell bird black blue boat book bottle box bread bridge bright brother brown build busy cake
    calm camp candle captain car carry castle cat chair child circle city clean climb clock cloud
    coast coat coffee cold color cook corner country cow cup dance dark deep desert dinner doctor
    dog door dream drink drive dry early earth east egg empty engine evening family farm fast
    father field fire fish flag floor flower fly follow forest fresh friend fruit game garden gate
    gentle gift glass gold grass green ground guest hall hand happy harbor hat heavy high hill
    history home horse hot house ice idea iron island journey key king kitchen lake lamp large late
    laugh leaf learn letter library light lion listen little long machine map market metal milk
    mirror money moon morning mother mountain music narrow near new night north number ocean office
    old open orange paint paper park path people picture plant pocket quiet rain read red river
    road rock roof room rope round run salt sand school sea season shadow sheep ship shop silver
    sing sister sky sleep slow small smoke snow soft song south spring square star station stone
    storm story street strong summer sun table tall tea teacher tower town train travel tree under
    valley village visit voice walk wall warm watch water weather west wheel white wide wild wind
    window winter wood work write yellow young
""".split()  # noqa: SIM905 (a list would take a line a word)
